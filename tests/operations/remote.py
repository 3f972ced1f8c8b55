"""REST over the network, for a koordui that is not the test run's own."""

import urllib3

_POOL = urllib3.PoolManager(maxsize=16)


def client(url, token, pool=_POOL):
    def send(method, path, body=None, headers=None):
        address = path if "://" in path else url + path
        headers = {"Authorization": f"Bearer {token}"} | (headers or {})
        return pool.request(method, address, json=body, headers=headers, retries=False, timeout=60)

    return send
