"""Running attempts of activities: on threads, the asyncio loop, processes and executors."""
