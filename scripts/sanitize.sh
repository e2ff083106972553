#!/usr/bin/env bash
# Runs the GPU tests under one of compute-sanitizer's tools, a share on each core. The logs stay in build/.
#
#     scripts/sanitize.sh memcheck|racecheck [MARKERS]
set -euo pipefail
cd "$(dirname "$0")/.."
export TOOL=${1:?name a tool: memcheck or racecheck} MARKERS=${2:-gpu}
logs=build/sanitize-$TOOL

# Following child processes, such as the assemblers that XLA starts, crashes the sanitizer now and then; so each
# share is a process of its own. A host backtrace would keep Python's frames alive, and tensors with them.
run_share() {
  compute-sanitizer --tool "$TOOL" --target-processes application-only --show-backtrace device \
    --report-api-errors no --error-exitcode 1 python -m pytest -m "$MARKERS" --verbose "@$1" >"$1.log" 2>&1
}
export -f run_share

rm -rf "$logs" && mkdir -p "$logs"
python -m pytest -m "$MARKERS" --collect-only --quiet | grep :: | split --elide-empty-files -n "r/$(nproc)" - "$logs/"
trap 'tail --quiet --lines 2 "$logs"/*.log' EXIT
printf '%s\n' "$logs"/* | xargs --max-procs 0 -I {} bash -c 'run_share {}'
