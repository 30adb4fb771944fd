"""One loop that runs requests on every loaded model, and the ways to wait for their outputs."""
