"""Manifests put a function or an HTTP service on the fabric with no change to its code."""
