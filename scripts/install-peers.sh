#!/bin/sh
# Installs the competitor routers that the benchmarks compare against, into .tools/peers.
set -eu
cd "$(dirname "$0")/.."

target=.tools/peers
pins="vllm-router==0.2.0 smg==1.13.0"

[ "$(cat "$target/installed" 2>/dev/null)" = "$pins" ] && exit 0
"${PYTHON:-python3}" -m venv --clear "$target"
# shellcheck disable=SC2086
"$target/bin/pip" install --quiet $pins
echo "$pins" > "$target/installed"
