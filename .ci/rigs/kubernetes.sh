#!/usr/bin/env bash
# A private one-node Kubernetes cluster for tests, with the images of `stockade image build` and the namespaces, role
# and network policy of deploy/kubernetes. Needs root, micromamba and cgroup v1.
#   eval "$(.ci/rigs/kubernetes.sh start DIR)"; ...; .ci/rigs/kubernetes.sh stop DIR
#   docker save IMAGE | .ci/rigs/kubernetes.sh load DIR
set -euo pipefail
rigs=$(dirname "$(realpath "$0")")
source "$rigs/enclosure.sh"

checkout=$(realpath "$rigs/../..")
python=${STOCKADE_RIG_PYTHON:-$checkout/.venv/bin/python}
tools=(kubernetes-{server,node,client}=1.34.3 etcd=3.4.16)
node_address=10.200.0.1
service_address=10.201.0.1

install_tools() {
    local missing=()
    command -v containerd >/dev/null || missing+=(containerd)
    command -v runc >/dev/null || missing+=(runc)
    command -v ip >/dev/null || missing+=(iproute2)
    command -v openssl >/dev/null || missing+=(openssl)
    [[ -x /usr/lib/cni/bridge ]] || missing+=(containernetworking-plugins)
    if ((${#missing[@]})); then
        apt-get update -qq
        env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}"
    fi
    [[ -x $1/bin/kubelet ]] || micromamba create --yes --quiet --prefix "$1" --override-channels -c conda-forge "${tools[@]}"
}

until_it_works() { until "$@" >/dev/null 2>&1; do sleep 0.2; done; }

daemon() { "$@" >"$1.log" 2>&1 & }

# The kubelet sets these unless they have its values already. It gets plain files, and the machine keeps its own.
shield_the_kernel() {
    local setting
    mount --bind /proc/sys /proc/sys
    mount --bind /proc/sys/net /proc/sys/net
    mount -o remount,bind,ro /proc/sys
    for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        echo "${setting#*=}" >"/run/${setting//\//.}"
        mount --bind "/run/${setting//\//.}" "/proc/sys/${setting%=*}"
    done
    mount --bind /dev/null /dev/kmsg
    mount -t tmpfs tmpfs /var/log
    mount --make-rshared /
}

make_network() {
    ip link set lo up
    ip address add "$service_address" dev lo # there is no kube-proxy, so the API server has this address itself
    # A bridge with no address borrows a pod's. When that pod goes, the others are cut off until they ask again.
    ip link add pods address 02:00:00:00:00:01 type bridge
    ip address add "$node_address/22" dev pods
    ip link set pods up
    mkdir cni
    cat >cni/pods.conflist <<JSON
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "pods", "ipam":
  {"type": "host-local", "subnet": "10.200.0.0/22", "gateway": "$node_address", "routes": [{"dst": "0.0.0.0/0"}]}}]}
JSON
}

make_keys() {
    local new=(-x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 30)
    openssl ecparam -name prime256v1 -genkey -noout -out tokens.key
    openssl req "${new[@]}" -subj /CN=rig -addext keyUsage=critical,keyCertSign -keyout ca.key -out ca.crt
    openssl req "${new[@]}" -subj /O=system:masters/CN=admin -CA ca.crt -CAkey ca.key -keyout admin.key -out admin.crt \
        -addext basicConstraints=CA:FALSE -addext "subjectAltName=IP:127.0.0.1,IP:$node_address,IP:$service_address"
}

# Takes the API server's port and the user's credentials.
kubeconfig() {
    cat <<YAML
apiVersion: v1
kind: Config
current-context: rig
clusters: [{name: rig, cluster: {server: "https://127.0.0.1:$1", certificate-authority: "$PWD/ca.crt"}}]
users: [{name: rig, user: {$2}}]
contexts: [{name: rig, context: {cluster: rig, user: rig, namespace: stockade-sandboxes}}]
YAML
}

start_containerd() {
    cat >containerd.toml <<TOML
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs",
  "io.containerd.snapshotter.v1.btrfs", "io.containerd.snapshotter.v1.devmapper", "io.containerd.snapshotter.v1.zfs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {bin_dir = "/usr/lib/cni", conf_dir = "$PWD/cni"}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes]
runc = {runtime_type = "io.containerd.runc.v2"}
whole-proc = {runtime_type = "io.containerd.runc.v2", options = {BinaryName = "$PWD/runc-whole-proc"}}
TOML
    printf '#!/bin/sh\nexec %q -S %q whole-proc "$@"\n' "$python" "$rigs/kubernetes_parts.py" >runc-whole-proc
    chmod +x runc-whole-proc
    daemon containerd --config containerd.toml
    until_it_works ctr version
}

start_control_plane() {
    local serving=(--tls-cert-file admin.crt --tls-private-key-file admin.key)
    local client=(--kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 --kube-api-qps 500)
    daemon etcd --data-dir /run/etcd
    daemon kube-apiserver "${serving[@]}" --secure-port 443 --advertise-address "$node_address" \
        --etcd-servers http://127.0.0.1:2379 --service-cluster-ip-range 10.201.0.0/24 \
        --client-ca-file ca.crt --authorization-mode RBAC --enable-priority-and-fairness=false \
        --service-account-issuer https://kubernetes.default.svc \
        --service-account-key-file tokens.key --service-account-signing-key-file tokens.key \
        --kubelet-client-certificate admin.crt --kubelet-client-key admin.key --kubelet-certificate-authority ca.crt \
        --kubelet-preferred-address-types InternalIP --disable-admission-plugins StorageObjectInUseProtection
    until_it_works kubectl get --raw /readyz
    daemon kube-scheduler "${client[@]}"
    daemon kube-controller-manager "${client[@]}" --root-ca-file ca.crt --controllers \
        deployment,replicaset,garbagecollector,namespace,nodelifecycle,persistentvolume-binder,resourcequota,root-ca-cert-publisher,serviceaccount
}

start_kubelet() {
    cat >kubelet.yaml <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {x509: {clientCAFile: ca.crt}}
tlsCertFile: admin.crt
tlsPrivateKeyFile: admin.key
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
makeIPTablesUtilChains: false
resolvConf: ""
volumePluginDir: /var/lib/kubelet/volume-plugins
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 50Mi}
maxPods: 500
podPidsLimit: 1024
eventRecordQPS: 1
eventBurst: 1
kubeAPIQPS: 500
YAML
    install -D "$checkout/deploy/kubernetes/node/stockade.json" /var/lib/kubelet/seccomp/stockade.json
    daemon kubelet --config kubelet.yaml --kubeconfig "$KUBECONFIG" --node-ip "$node_address" --hostname-override node
}

is_schedulable() { [[ $(kubectl get node node --output 'jsonpath={.metadata.name}{.spec.taints}') == node ]]; }

serve() {
    local admin="client-certificate: \"$PWD/admin.crt\", client-key: \"$PWD/admin.key\"" loading each
    trap 'touch failed' EXIT
    export PATH=$PWD/tools/bin:$PATH KUBECONFIG=$PWD/inner.kubeconfig KUBECACHEDIR=/run/kubectl
    unset {http,https}_proxy {HTTP,HTTPS}_PROXY
    "$python" "$rigs/kubernetes_parts.py" forward &
    exec 9>&-
    shield_the_kernel
    make_network
    make_keys
    kubeconfig 443 "$admin" >"$KUBECONFIG"
    start_containerd
    "$python" "$rigs/kubernetes_parts.py" images default dev &
    loading=$!
    start_control_plane
    wait "$loading"
    start_kubelet
    for each in "$checkout"/deploy/kubernetes/[012]*.yaml; do kubectl create --validate=false --filename "$each"; done
    until_it_works kubectl get serviceaccount default --namespace stockade-sandboxes
    until_it_works is_schedulable
    kubeconfig "$STOCKADE_RIG_PORT" "$admin" >admin.kubeconfig
    kubeconfig "$STOCKADE_RIG_PORT" "token: $(kubectl create token stockade --namespace stockade --duration 720h)" >role.kubeconfig
    touch ready
    wait
}

# The enclosure asks 300 times.
answers() {
    [[ -f $dir/state/ready ]] && return
    [[ -f $dir/state/failed ]] || sleep 0.7
    return 1
}

exports() { printf 'export STOCKADE_TEST_KUBERNETES=%q\n' "$dir/state"; }

if [[ $# == 2 && $1 == start && -z ${STOCKADE_RIG_PORT:-} ]]; then
    mkdir -p "$2/state"
    chmod 700 "$2/state"
    install_tools "$(realpath "$2")/state/tools" >&2
    exec "$python" "$rigs/kubernetes_parts.py" listen bash "$0" "$@"
elif [[ $# == 2 && $1 == load ]]; then
    exec ctr --address "/proc/$(<"$2/pid")/root/run/containerd/containerd.sock" --namespace k8s.io images import -
fi
main "$@"
