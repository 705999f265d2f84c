#!/usr/bin/env bash
# Prints the path of a program that the tests or the checks need: the one on PATH
# if it has the right version, or else one installed from conda-forge or Debian into .tools.
#
# Usage: hack/tool.sh NAME [VERSION], as in "hack/tool.sh kube-apiserver 1.30"
set -euo pipefail

name=${1:?usage: hack/tool.sh NAME [VERSION]}
version=${2:-}
tools=${TOOLS_DIR:-$(cd "$(dirname "$0")/.." && pwd)/.tools}

die() {
  echo "hack/tool.sh: $*" >&2
  exit 1
}

version_flag=--version
case $name in
kube-apiserver | kube-controller-manager) : "${version:=1.34}" && packages=("kubernetes-server=$version") ;;
kubectl) : "${version:=1.34}" && packages=("kubernetes-client=$version") version_flag="version --client" ;;
golangci-lint) : "${version:=2.12}" && packages=("golangci-lint=$version") ;;
protoc) packages=(libprotobuf) ;;
coredns) packages=(coredns) ;;
promtool) packages=(debian-prometheus) ;;
moto_server) packages=(moto=5.1 flask flask-cors) ;;
haproxy | ip | nft) packages=() ;;
*) die "unknown program $name" ;;
esac

installed=$tools/${packages[0]:-none}
installed=${installed//=/-}
if [[ -e $installed/.complete ]]; then
  echo "$installed/bin/$name"
  exit
fi

# moto_server cannot tell its version, so one on PATH is not trusted.
if [[ $name != moto_server ]] && found=$(PATH=$PATH:/usr/sbin:/sbin command -v "$name"); then
  # shellcheck disable=SC2086 # the flag may be two words
  if [[ -z $version || $("$found" $version_flag 2>&1) == *[\ v]"$version".* ]]; then
    echo "$found"
    exit
  fi
fi

((${#packages[@]})) || die "$name is not on PATH; on Debian: apt-get install haproxy iproute2 nftables"

install() {
  if [[ $name == promtool ]]; then
    # conda-forge's prometheus has no promtool, and installing Debian's would start a server.
    mkdir -p "$installed/bin"
    (cd "$installed" && apt-get download -qq prometheus && dpkg --fsys-tarfile ./*.deb | tar -x -C bin --strip-components 3 ./usr/bin/promtool) ||
      die "promtool is not on PATH, and Debian's prometheus package could not be fetched; put it there"
    return
  fi
  command -v micromamba >/dev/null ||
    die "$name $version is not on PATH; put it there, or install micromamba (https://mamba.readthedocs.io) to have it fetched"
  micromamba create --yes --quiet --prefix "$installed" --override-channels --channel conda-forge "${packages[@]}"
}

mkdir -p "$tools"
# Test packages run side by side and may ask for the same program.
exec 9>"$tools/.lock"
if command -v flock >/dev/null; then flock 9; fi
if [[ ! -e $installed/.complete ]]; then
  echo "Installing ${packages[*]} into $installed" >&2
  rm -rf "$installed"
  install >&2
  touch "$installed/.complete"
fi
echo "$installed/bin/$name"
