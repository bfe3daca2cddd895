"""A seeded simulator: the real engine in one thread, on a virtual clock, under faults.

===============  ===================================================================
`programs`       random workflow programs, as data
`workflows`      the code that interprets them, and notes all that it observes
`asyncio_steps`  the part of that code that uses asyncio
`processes`      plain processes that monitor, link to and supervise runs
`callers`        random use of the verbs, with each answer checked as it is given
`world`          the loop that picks what happens next, and the faults
`cluster`        a world of several nodes, on the store in `cluster_store`
`seeds`          which world a seed gives
`record`         every commit that was written, checked as it is written
`audit`          the checks that need the whole store
`trees`          the checks of durable supervisors
`queues`         options that put runs and activities in queues, and their operator
`workers`        workers that lease the attempts of one such queue
`queue_checks`   the checks of queues
`streams`        writers and readers of streams
`interceptors`   sound and unruly ones, in every process
`encryption`     a sealed store, whose keys change
`scenario`       a small world for one feature; `seeds` lists them
`reach`          how much of the engine the seeds reach
`elsewhere`      replays in another process
`internals`      what the rest has to know of the engine beyond its public API
`sabotage`       ways to break the engine, which the seeds must catch
===============  ===================================================================
"""
