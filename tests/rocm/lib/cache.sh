# shellcheck shell=bash
# The cache folder, and how an entry gets into it. Sourced by the scripts one folder up.

cache=${STREAM_EXECUTOR_TEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/stream-executor-tests}
[[ $cache == /* ]] || cache=$PWD/$cache

# ensure NAME COMMAND...
# Has `COMMAND... FOLDER` fill $cache/NAME, unless that was done before. Of several processes one
# does the work and the others wait. An interrupted attempt has no `.done`, and is thrown away.
ensure() {
    local folder=$cache/$1
    shift
    [[ -e $folder/.done ]] && return
    mkdir -p "${folder%/*}"
    (
        flock 9
        [[ -e $folder/.done ]] && exit
        rm -rf "$folder"
        mkdir "$folder"
        "$@" "$folder" </dev/null >&2
        touch "$folder/.done"
    ) 9>"$folder.lock"
}

# Prints a short name for whatever is on standard input.
digest() {
    local sum
    sum=$(md5sum)
    echo "${sum:0:16}"
}
