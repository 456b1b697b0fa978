# shellcheck shell=bash
# Builds the stand-ins. Cache entries are named after their sources, so an edit gives a new one
# and never disturbs a test that is running. Needs cache.sh.

: "${here:?}" "${cache:?}"

compiler=$(command -v c++) || {
    echo "$0: the stand-ins need a C++ compiler, as c++" >&2
    exit 1
}
flags=(-std=c++17 -fPIC -pthread -Wall -Wextra "-DSTANDIN_COMPILER=\"$compiler\"")
# For the files that do arithmetic.
fast_flags=(-O3 -fcx-limited-range)
if grep -qw -m1 avx2 /proc/cpuinfo; then
    fast_flags+=(-mavx2 -mfma -mf16c)
fi

# digest_of FILE...: names these files, the headers that they may include, and the way to build.
digest_of() {
    {
        echo "${flags[*]} ${fast_flags[*]}"
        cat "$@" "$here"/{api,runtime,double,double/*}/*.h
    } | digest
}

# compile SOURCE FOLDER
compile() {
    local optimize=(-O1)
    case $1 in
    */gemm.cc | */convolution.cc | */transform.cc) optimize=("${fast_flags[@]}") ;;
    */grid.cc) optimize=(-O2) ;;
    esac
    "$compiler" "${flags[@]}" "${optimize[@]}" -I"$here" -c "$1" -o "$2/object.o"
}

# link_library FOLDER SONAME ARGUMENT...: compiles the .cc arguments; the linker gets the others.
link_library() {
    local folder=$1 soname=$2 argument entry inputs=()
    for argument in "${@:3}"; do
        if [[ $argument == *.cc ]]; then
            entry=objects/$(digest_of "$argument")
            ensure "$entry" compile "$argument"
            argument=$cache/$entry/object.o
        fi
        inputs+=("$argument")
    done
    # Never unloaded, because streams have threads.
    "$compiler" -shared -pthread -Wl,-soname,"$soname",-z,nodelete -o "$folder/$soname" \
        "${inputs[@]}" -ldl
}

# build_double ROCM FOLDER
build_double() {
    local rocm=$1 folder=$2 library target
    echo "Building the double of ROCm $rocm in $folder (once)"
    link_library "$folder" "libamdhip64.so.$rocm" "$here"/{runtime,double/hip}/*.cc
    local links=("$folder/libamdhip64.so.$rocm" -Wl,-rpath,\$ORIGIN,--no-undefined) hipblaslt=()
    # ROCm 7's rocBLAS needs hipBLASLt, as AMD's build does. ROCm 6 has none, as in Debian.
    if ((rocm == 7)); then
        link_library "$folder" libhipblaslt.so.1 "$here"/double/{hipblaslt/*.cc,rocblas/gemm.cc} \
            "${links[@]}"
        hipblaslt=("-Wl,--no-as-needed,-rpath,$folder" "$folder/libhipblaslt.so.1")
        mkdir -p "$folder/hipblaslt/library"
        for target in 908 90a 942 950 1100 1101 1102 1151 1200 1201; do
            touch "$folder/hipblaslt/library/TensileLibrary_lazy_gfx$target.dat"
        done
    fi
    link_library "$folder" "librocblas.so.$((rocm - 2))" "$here"/double/rocblas/*.cc \
        "${links[@]}" "${hipblaslt[@]}"
    for library in "hiprtc.so.$rocm" MIOpen.so.1 rocfft.so.0 rccl.so.1; do
        local name=${library%%.*}
        link_library "$folder" "lib$library" "$here/double/${name,,}"/*.cc "${links[@]}"
    done

    cp "$here"/double/kernel/{abi,prelude}.h "$folder"
    # Tests copy this folder while others compile, so the files that come and go lie outside it.
    mkdir -p "$folder.kernels" "$folder/rocblas/library"
    ln -s "$folder.kernels" "$folder/kernels"
    for target in 803 900 906 908 90a 942 950 1010 1030 1100 1101 1102 1151 1200 1201; do
        touch "$folder/rocblas/library/TensileLibrary_lazy_gfx$target.dat"
    done
}

# Builds the double if need be, and sets `standins` to its folder.
ensure_double() {
    local entry
    entry=double-$1-$(digest_of "$here"/{runtime,double/*}/*.cc "$here/lib/build.sh")
    ensure "$entry" build_double "$1"
    # shellcheck disable=SC2034 # For the caller.
    standins=$cache/$entry
}
