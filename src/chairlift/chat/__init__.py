"""A turn of a conversation in no API's form: one request, its prompt, and its events."""
