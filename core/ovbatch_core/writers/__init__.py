"""Results, written in the formats that users take away."""
