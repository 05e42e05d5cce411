"""Request bodies: JSON, and multipart uploads."""
