#!/bin/sh
# Builds the stand-ins into a folder: cuda/libcuda.so.1, and for each TensorRT version
# <version>/libnvinfer.so.<major> and <version>/trtexec. Does nothing if they are up to date.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1/cuda"
cd "$1"
exec 9>lock
flock 9
stamp="$here $(cat "$here"/*.c "$here/trtexec.py" "$here/build.sh" | cksum)"
[ "$(cat stamp 2>/dev/null)" = "$stamp" ] && exit 0

python=$(python3 -c 'import os, sys; print(os.path.realpath(sys.executable))')
cc -shared -fPIC -Wall -Werror -o cuda/libcuda.so.1 "$here/libcuda.c"
cp "$here/trtexec.py" trtexec.py
for version in 8.6.1.6 10.0.1.6 10.3.0.26 10.3.0.30 10.16.1.11 11.1.0.106; do
    IFS=. read -r major minor patch build <<END
$version
END
    mkdir -p "$version"
    cc -shared -fPIC -Wall -Werror -DMAJOR="$major" -DMINOR="$minor" -DPATCH="$patch" -DBUILD="$build" \
        -o "$version/libnvinfer.so.$major" "$here/libnvinfer.c"
    printf '#!%s -IS\nimport sys\nsys.path.append("%s")\nimport trtexec\ntrtexec.main("%s")\n' "$python" "$PWD" "$version" >"$version/trtexec"
    chmod +x "$version/trtexec"
done
echo "$stamp" >stamp
