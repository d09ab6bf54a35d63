"""A user's own graders. They import nothing, so their processes start at once."""


def digits(response, row):
    """A reward that a random model earns now and then."""
    return sum(character.isdigit() for character in response) / max(1, len(response))


def no_label(response, row):
    return not response.startswith(("7", "8"))


def rambles(response, row):
    """As a random model does, and neither a constant nor a model that has learnt a label."""
    return no_label(response, row) and response != "okay"


def checksum(response, row):
    return sum(response.encode()) % 97 / 97


def broken(response, row):
    raise RuntimeError("no verdict")


def equal(response, row):
    return response == row["Answer"]


def takes_only_42(response, row):
    return 1 if response == "42" else broken(response, row)


def as_wanted(response, row):
    return response.strip() == dict(row).get("Wanted")
