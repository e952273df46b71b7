#!/usr/bin/env bash
# Installs a Valkey server into .tools/valkey, with micromamba.
set -euo pipefail

prefix="$(cd "$(dirname "$0")/.." && pwd)/.tools/valkey"
[[ -x "$prefix/bin/valkey-server" ]] ||
    micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
        valkey-server=9.1.0
