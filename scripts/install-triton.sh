#!/bin/sh
# Unpacks a real tritonserver, from NVIDIA's PyTriton wheel, into the folder given. It runs on a CPU
# and has the Python backend only. The second argument is a Python with pip.
set -eu
folder=$1 python=$2
version=$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
rm -rf "$folder"
"$python" -m pip install --quiet --no-deps --no-compile --target "$folder/wheel" nvidia-pytriton==0.7.0

server=$folder/wheel/pytriton/tritonserver
mkdir -p "$folder/backends"
cp -r "$server/backends/python" "$folder/backends/"
cp "$server/python_backend_stubs/$version/triton_python_backend_stub" "$folder/backends/python/"
chmod +x "$server/bin/tritonserver" "$folder/backends/python/triton_python_backend_stub"
# The stub imports from its own folder, and was built against NumPy 1.
"$python" -m pip install --quiet --no-warn-conflicts --target "$folder/backends/python" numpy==1.26.4 onnxruntime==1.20.1

libpython=$("$python" -c 'import sysconfig; print(sysconfig.get_config_var("LIBDIR"))')
[ -e "$libpython/libpython$version.so.1.0" ] || "$(dirname "$0")/need-package.sh" "libpython$version"
home=$("$python" -c 'import sys; print(sys.base_prefix)')
cat >"$folder/tritonserver" <<END
#!/bin/sh
here=\$(dirname "\$(readlink -f "\$0")")
export LD_LIBRARY_PATH="\$here/wheel/nvidia_pytriton.libs:$libpython\${LD_LIBRARY_PATH:+:\$LD_LIBRARY_PATH}"
# The stub takes its standard library from the first python3 that it finds.
export PATH="$home/bin:\$PATH"
exec "\$here/wheel/pytriton/tritonserver/bin/tritonserver" --backend-directory="\$here/backends" "\$@"
END
chmod +x "$folder/tritonserver"
