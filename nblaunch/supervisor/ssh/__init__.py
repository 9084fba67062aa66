"""Runs a job on other hosts over ssh, with no shared files and nothing of ours installed there.

Here, `driver` leads one `host` for each, over a `link`. There, `arrival` unpacks nblaunch, a
`visit` answers the link's calls, and a `keeper`, which outlives any one link, owns the ranks.
"""
