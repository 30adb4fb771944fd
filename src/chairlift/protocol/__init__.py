"""The APIs' requests and replies, with no HTTP: the server and the batch runner share them."""
