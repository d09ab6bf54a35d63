"""Why the Hub did not give something, in words that say what to do about it."""

from arena_ray.errors import cause


def explained(error: BaseException, repository: str) -> str:
    """`datasets` wraps the Hub's own errors in its own, so their causes are looked at too."""
    from huggingface_hub import errors

    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)

    def has(*kinds: type[BaseException]) -> bool:
        return any(isinstance(link, kinds) for link in chain)

    if has(errors.GatedRepoError) or "gated dataset" in str(error):
        return f"{repository} is gated: accept its terms on the Hub, then set HF_TOKEN"
    if has(errors.RevisionNotFoundError):
        return f"{repository} has no such revision on the Hub"
    if has(errors.RepositoryNotFoundError) or type(error).__name__ == "DatasetNotFoundError":
        return f"the Hub has no {repository}: check its spelling, or set HF_TOKEN if it is private"
    if has(errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled, ConnectionError, TimeoutError):
        return (
            f"the Hub cannot be reached for {repository}: without a network, "
            "name a folder that `arena-ray fetch` has filled as --data-dir"
        )
    return f"the Hub did not give {repository}: {cause(error)[:200]}"
