"""Processes for work whose cost a caller's input decides, which can be killed at any moment.

    parent ──starts──▶ fork server ──forks──▶ workers
       └───────────── one socket for each ──────┘

The fork server is a fresh interpreter that loads the state once, tokenizers and all. Workers share
its memory, so one starts in milliseconds. `multiprocessing` would run the user's script again.
"""
