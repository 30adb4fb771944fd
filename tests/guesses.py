"""One client tries to learn what another has sent, with a model that takes a byte as a token."""

OPENING = "Dear customer, this is the code that unlocks your new locker: "  # 62 bytes
SECRET = 47


def cached_tokens(http, key, number):
    """The number ends the prompt's second block."""
    body = {"prompt": f"{OPENING}{number:02}.", "max_tokens": 1, "add_special_tokens": False}
    reply = http.post("/v1/completions", json=body, headers={"x-api-key": key})
    assert reply.status_code == 200, reply.text
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def guessed(http, key):
    """The numbers, of all 100, whose whole prompt the server seems to have seen before."""
    return [number for number in range(100) if cached_tokens(http, key, number) == 64]
