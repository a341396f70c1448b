"""What a desktop needs inside its sandbox, whether that comes from the host or from an image."""

import json

from stockade.protocol import wire

PROGRAMS = ("Xvfb", "openbox", "xterm", "chromium")
PACKAGES = (
    *("chromium", "fonts-dejavu-core", "fonts-noto-cjk", "fonts-noto-color-emoji"),
    *("openbox", "x11vnc", "xdotool", "xterm", "xvfb"),
)
INSTALL = f"apt-get install --no-install-recommends {' '.join(PACKAGES)}"
BUILD = "stockade image build --desktop"

_NOWHERE = "data:,"
BROWSER_FLAGS = (
    # Chromium's own sandbox is made of namespaces, which our system call filter refuses to everything inside it.
    "--no-sandbox",
    f"--proxy-server=http://127.0.0.1:{wire.PROXY_PORT}",
    "--proxy-bypass-list=<-loopback>",  # the proxy decides whether a loopback name means the sandbox or the host
    *("--disable-gpu", "--disable-smooth-scrolling", "--password-store=basic", "--start-maximized"),
    *("--no-first-run", "--no-default-browser-check", "--hide-crash-restore-bubble", "--disk-cache-size=50000000"),
    # Its own calls home would fill the audit log with refusals that no page caused.
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-pings"),
    *("--disable-breakpad", "--disable-field-trial-config"),
    f"--component-updater=url-source={_NOWHERE}",
    *(f"--{service}-url=https://localhost:1" for service in ("gaia", "gcm-checkin")),  # a port that it refuses itself
)
_BROWSER_POLICY = {
    "AlternateErrorPagesEnabled": False,
    "AutofillAddressEnabled": False,
    "AutofillCreditCardEnabled": False,
    "BackgroundModeEnabled": False,
    "BrowserNetworkTimeQueriesEnabled": False,
    "BrowserSignin": 0,
    "CommandLineFlagSecurityWarningsEnabled": False,
    "ComponentUpdatesEnabled": False,
    "DefaultSearchProviderEnabled": False,
    "DownloadDirectory": "/workspace",
    "MaxConnectionsPerProxy": wire.MOST_CONNECTIONS // 2,
    "MetricsReportingEnabled": False,
    "NetworkPredictionOptions": 2,
    "NewTabPageLocation": "about:blank",
    "PasswordManagerEnabled": False,
    "SafeBrowsingProtectionLevel": 0,
    "SpellcheckLanguageBlocklist": ["en-US"],  # switching the checker off would not stop its dictionary's download
    "TranslateEnabled": False,
}

FILES = {
    "/etc/chromium/policies/managed/stockade.json": json.dumps(_BROWSER_POLICY) + "\n",
    # Debian's launcher reads this, so the browser works however the agent starts it.
    "/etc/chromium.d/stockade": f"CHROMIUM_FLAGS='{' '.join(BROWSER_FLAGS)}'\n",
}
