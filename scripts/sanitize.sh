#!/usr/bin/env bash
# Runs the GPU tests under one of compute-sanitizer's tools, a share on each core. The logs stay in build/.
#
#     scripts/sanitize.sh memcheck|racecheck [MARKERS]
set -euo pipefail
cd "$(dirname "$0")/.."
export TOOL=${1:?name a tool: memcheck or racecheck} MARKERS=${2:-gpu}
logs=build/sanitize-$TOOL
shares=$(getconf _NPROCESSORS_ONLN)

# Following child processes, such as the assemblers that XLA starts, crashes the sanitizer now and then; so each
# share is a process of its own. A host backtrace would keep Python's frames alive, and tensors with them.
run_share() {
  compute-sanitizer --tool "$TOOL" --target-processes application-only --show-backtrace device \
    --max-connections 256 --launch-timeout 300 --racecheck-num-workers 4 --report-api-errors no \
    --error-exitcode 1 python -m pytest -m "$MARKERS" --verbose "@$1" >"$1.log" 2>&1
}
export -f run_share

# The test left out uses the GPU only in a child process, which would not be checked and would hang.
# The frameworks' tests come last, since some that use JAX stall and would hold up the rest of their share.
rm -rf "$logs" && mkdir -p "$logs"
python -m pytest -m "$MARKERS" -k "not test_the_installed_peers_run" --collect-only --quiet | grep :: |
  awk '/^tests\/integrations/ { last = last $0 "\n"; next } { print } END { printf "%s", last }' |
  split --elide-empty-files -n "r/$shares" - "$logs/"
trap 'tail --quiet --lines 2 "$logs"/*.log' EXIT
printf '%s\n' "$logs"/* | xargs --max-procs 0 -I {} bash -c 'run_share {}'
