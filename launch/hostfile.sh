#!/usr/bin/env bash
# Train on every node of a hostfile:
#     launch/hostfile.sh launch/hostfile --config_file x.yaml --output /shared/runs
# That needs pdsh and ssh. Without them, run it on each node with NODE_RANK=0, 1, ...
# MASTER_ADDR (default: the first node) and MASTER_PORT say where the nodes meet.
set -euo pipefail

if [ ! -f "${1:-}" ]; then
    echo "usage: $0 HOSTFILE [flags and overrides of dstrain train]" >&2
    exit 2
fi

# DeepSpeed would take a byte-order mark for part of the first line. The copy lasts as long as it is open.
nodes=$(mktemp)
sed $'1s/^\xef\xbb\xbf//' "$1" >"$nodes"
exec 3<"$nodes"
first=$(awk '$1 !~ /^#/ && NF > 1 { print $1; exit }' "$nodes")
rm "$nodes"
shift

options=(--hostfile /dev/fd/3 --master_addr "${MASTER_ADDR:-$first}" --master_port "${MASTER_PORT:-29500}")
if [ -n "${NODE_RANK:-}" ]; then
    options+=(--no_ssh --node_rank "$NODE_RANK")
elif [[ $* == *[\`\$\&\;\|\<\>\(\)\*\?\[\]\{\}\\\"\'\#$'\n']* ]]; then
    echo "error: pdsh hands the arguments to each node's shell. Put values with special characters in the YAML file." >&2
    exit 2
fi
exec deepspeed --quiet "${options[@]}" --module dstrain train "$@"
