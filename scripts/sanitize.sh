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

# XLA's autotuner takes minutes under the sanitizer, and can crash there.
export XLA_FLAGS="--xla_gpu_autotune_level=0 --xla_gpu_enable_command_buffer="

# Two tests are left out. One uses the GPU only in a child process, which would not be checked and would hang.
# The other repeats two small kernels 80,000 times, which takes too long.
left_out="test_the_installed_peers_run or test_the_handler_runs_while_another_thread_holds_the_gil"
rm -rf "$logs" && mkdir -p "$logs"
python -m pytest -m "$MARKERS" -k "not ($left_out)" --collect-only --quiet | grep :: |
  split --elide-empty-files -n "r/$shares" - "$logs/"
trap 'tail --quiet --lines 2 "$logs"/*.log' EXIT
printf '%s\n' "$logs"/* | xargs --max-procs 0 -I {} bash -c 'run_share {}'
