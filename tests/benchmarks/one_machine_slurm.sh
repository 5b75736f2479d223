#!/bin/sh
# Runs a command beside a Slurm of two nodes on this machine, in a network namespace that has only
# loopback. It needs root, and Debian 12's packages, unpacked and not installed:
#
#     apt-get download slurmctld slurmd slurm-client slurm-wlm-basic-plugins munge libmunge2 \
#         libhwloc15 liblua5.1-0
#     for each in *.deb; do dpkg -x "$each" UNPACKED; done
#     sh tests/benchmarks/one_machine_slurm.sh UNPACKED COMMAND...
#
# There is no accounting, so sacct fails. Jobs in the partition `urgent` pre-empt the others.
set -eu
[ "${1:-}" = --inside ] || exec unshare --net --uts sh "$0" --inside "$@"
root=$(realpath "$2"); shift 2
state=$(mktemp -d); chmod 755 "$state"; mkdir "$state/state"
ip link set lo up; hostname localhost
ip addr add 127.0.0.2/8 dev lo  # With 127.0.0.1 alone, getaddrinfo under AI_ADDRCONFIG finds no IPv4.
libraries=$root/usr/lib/$(uname -m)-linux-gnu
export PATH="$root/usr/bin:$root/usr/sbin:$PATH" SLURM_CONF="$state/slurm.conf"
export LD_LIBRARY_PATH="$libraries:$libraries/slurm-wlm"
export RENDEZVOUS_HOST=localhost GLOO_SOCKET_IFNAME=lo  # The nodes' names are not hosts' names.
cat > "$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
PluginDir=$libraries/slurm-wlm
AuthInfo=socket=$state/munge.sock
StateSaveLocation=$state/state
SlurmdSpoolDir=$state/spool-%n
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
SlurmdParameters=config_overrides
NodeName=one NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001 CPUs=1 RealMemory=8000
NodeName=two NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002 CPUs=1 RealMemory=8000
PartitionName=main Nodes=one,two Default=YES PriorityTier=1
PartitionName=graced Nodes=one,two PriorityTier=1 GraceTime=60
PartitionName=urgent Nodes=one,two PriorityTier=2 PreemptMode=OFF
CONF
mungekey --create --keyfile "$state/munge.key"
munged --foreground --key-file="$state/munge.key" --socket="$state/munge.sock" \
    --pid-file="$state/munge.pid" --seed-file="$state/munge.seed" > "$state/munged.log" 2>&1 &
daemons=$!
trap 'scancel --user root || :; sleep 2; kill $daemons; wait; rm -rf "$state"' EXIT
trap 'exit 130' INT TERM
sleep 2
slurmctld-wlm -D > "$state/slurmctld.log" 2>&1 &
daemons="$! $daemons"
for node in one two; do
    mkdir "$state/spool-$node"
    slurmd-wlm -D -N $node -d "$root/usr/sbin/slurmstepd-wlm" > "$state/$node.log" 2>&1 &
    daemons="$! $daemons"
done
tries=0
until [ "$(sinfo --noheader --partition main --states idle --format %D)" = 2 ]; do
    [ $((tries += 1)) -lt 30 ] || { tail "$state"/*.log; exit 1; }
    sleep 1
done
"$@"
