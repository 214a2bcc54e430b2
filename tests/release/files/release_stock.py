"""The function that the manifests name."""


def count(sku, shelf=1, country=None):
    return {"left": shelf}
