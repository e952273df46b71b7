#!/usr/bin/env bash
# Installs what the monitoring tests run, from Debian: Prometheus and promtool into
# .tools/monitoring, and Chromium on the system unless it is there already.
set -euo pipefail

prefix="$(cd "$(dirname "$0")/.." && pwd)/.tools/monitoring"
[[ -x "$prefix/usr/bin/promtool" ]] && command -v chromium >/dev/null && exit 0

as_root=()
((EUID == 0)) || as_root=(sudo)
"${as_root[@]}" apt-get update -qq
command -v chromium >/dev/null ||
    "${as_root[@]}" apt-get install -qq --yes --no-install-recommends chromium fonts-inter

# Unpacked, not installed: installing would start a server on the router's admin port.
rm -rf "$prefix" && mkdir -p "$prefix" && cd "$prefix"
apt-get download -qq prometheus
dpkg-deb --extract prometheus_*.deb .
rm prometheus_*.deb
