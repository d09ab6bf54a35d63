"""All use of Ray: joining or starting a cluster, Tune, Train, the engine pool, rollout actors and tasks."""
