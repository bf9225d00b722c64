"""Reads the forward proxy from the environment once: aiohttp would read it for each call."""

from urllib.request import getproxies, proxy_bypass

from yarl import URL

from tierwise.core.errors import UsageError
from tierwise.core.hosts import is_loopback


def get_forward_proxy(url: URL) -> URL | None:
    """Apply `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`. A loopback `url` is never proxied."""
    proxy_url = getproxies().get(url.scheme)
    if not proxy_url or is_loopback(url.host or "") or proxy_bypass(url.authority):
        return None
    try:
        proxy = URL(proxy_url if "://" in proxy_url else f"http://{proxy_url}")
        if proxy.scheme in ("http", "https") and proxy.host:
            return proxy
    except ValueError:
        pass
    # The message omits the variable's value, which may contain a password.
    raise UsageError(
        f"{url.scheme.upper()}_PROXY: write a URL such as http://proxy.example:3128, "
        f"or add {url.host} to NO_PROXY"
    )
