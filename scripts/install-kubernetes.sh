#!/usr/bin/env bash
# Installs a Kubernetes control plane, kubectl, Helm and a sandbox for Pods into .tools/kubernetes.
set -euo pipefail

prefix="$(cd "$(dirname "$0")/.." && pwd)/.tools/kubernetes"
packages=(
    kubernetes-server=1.34.3
    kubernetes-client=1.34.3
    kubernetes-helm=4.2.0
    etcd=3.4.16
    bubblewrap=0.11.1
)

if [[ -f "$prefix/installed" && "$(<"$prefix/installed")" == "${packages[*]}" ]]; then
    exit 0
fi
if ! command -v micromamba >/dev/null; then
    echo "micromamba is needed to install Kubernetes for the tests:" \
        "https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html" >&2
    exit 1
fi

rm -rf "$prefix"
micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
    "${packages[@]}"
echo "${packages[*]}" >"$prefix/installed"
