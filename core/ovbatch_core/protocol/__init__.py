"""The formats that users send and receive: plain rows, and OpenAI's bodies and batch lines."""
