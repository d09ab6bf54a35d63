"""Ray's actors: the engines that score and their pool, the rollout engines, the mailboxes and the janitor."""
