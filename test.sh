#!/usr/bin/env bash
# Lints and tests everything. What it needs, it installs under target/, but for Debian's chromium.
#
#   ./test.sh                  with the python3 on PATH and the oldest supported JAX
#   ./test.sh PYTHON...        also run the JAX tests with each of these and the newest JAX
set -euo pipefail
cd "$(dirname "$0")"
export TPU_SKIP_MDS_QUERY=1
readonly OLDEST_JAX="jax==0.10.2"

# Makes an environment with the wheel and its test tools: DIRECTORY PYTHON REQUIREMENT...
install() {
    local directory=$1 python=$2
    shift 2
    [ -x "$directory/bin/python" ] || "$python" -m venv "$directory"
    "$directory/bin/python" -m pip install --quiet --upgrade "pip>=25.1"
    "$directory/bin/pip" install --quiet --upgrade --group test "$@"
    "$directory/bin/pip" install --quiet --force-reinstall --no-deps .
}

run_python_tests() {
    local directory=$1
    shift
    PATH="$PWD/$directory/bin:$PATH" python -m pytest --quiet --numprocesses 2 --dist loadfile "$@"
}

# The programs that read our reports and the CI guide.
install_viewers() {
    if ! command -v chromium >/dev/null; then
        local as_root=(env DEBIAN_FRONTEND=noninteractive)
        [ "$(id -u)" = 0 ] || as_root=(sudo "${as_root[@]}")
        "${as_root[@]}" apt-get update -qq
        "${as_root[@]}" apt-get install -qq --no-install-recommends chromium fonts-dejavu-core
    fi
    PATH=$PATH:$PWD/target/actionlint/bin
    command -v actionlint >/dev/null ||
        micromamba create --quiet --yes --prefix "$PWD/target/actionlint" --channel conda-forge actionlint
}

cargo fmt --all --check
cargo clippy --locked --all-targets -- --deny warnings
cargo test --locked --release --quiet

install target/python/oldest python3 --group lint --group viewers "$OLDEST_JAX"
target/python/oldest/bin/ruff format --check
target/python/oldest/bin/ruff check
target/python/oldest/bin/mypy
run_python_tests target/python/oldest
install_viewers
run_python_tests target/python/oldest host/python/tests/viewers

for python in "$@"; do
    directory=target/python/newest-$("$python" -c 'import sys; print(sys.implementation.cache_tag)')
    install "$directory" "$python" jax
    run_python_tests "$directory"
done
