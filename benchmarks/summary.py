"""The entries of `results.json`."""

from statistics import median


def spread(values):
    return {"median": median(values), "min": min(values), "max": max(values), "rounds": len(values)}


def entry(ours, theirs, **more):
    """`ratio` is the peer's time over ours: the median over rounds in which both did the same work."""
    ratios = [b["seconds"] / a["seconds"] for a, b in zip(ours, theirs, strict=True)]
    sides = {}
    for name, laps in (("ours", ours), ("peer", theirs)):
        sides[name] = {"seconds": spread([lap["seconds"] for lap in laps]), "peak_gib": laps[-1]["peak_gib"]}
        if "tokens" in laps[0]:
            sides[name]["tokens_a_second"] = spread([lap["tokens"] / lap["seconds"] for lap in laps])
    return {"ratio": median(ratios), "ratios": spread(ratios), **sides, **more}


def against_the_fastest(ours, peers, **more):
    """`peers` holds the laps of each of the peer's settings, by their name."""
    seconds = {name: median(lap["seconds"] for lap in laps) for name, laps in peers.items()}
    fastest = min(seconds, key=seconds.get)
    return entry(ours, peers[fastest], peer_setting=fastest, peer_seconds=seconds, **more)
