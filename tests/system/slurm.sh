#!/usr/bin/env bash
# Run a command beside a two-node Slurm with pretend GPUs: slurm.sh STATE_FOLDER COMMAND...
#
# Everything lives in namespaces of its own. Its only network is a cable between the nodes, its configuration is
# mounted over Slurm's and never written there, and all its daemons end with the command.
set -euo pipefail
if [ -z "${INSIDE_TEST_SLURM:-}" ]; then
  INSIDE_TEST_SLURM=1 exec unshare --net --mount --uts --pid --fork --kill-child --mount-proc bash "$0" "$@"
fi
state=$1
shift
mkdir -p "$state"/{etc,ctld,db}
mount --bind "$state/etc" /etc/slurm
mount -t tmpfs -o mode=755 none /run
mkdir /run/munge /run/gpus
for card in 0 1 2 3; do mknod /run/gpus/$card c 1 3; done

# This is n1, which also has the controller. n2 has a host name and a network stack of its own.
# As on a new Debian or Ubuntu, a node's own name leads to its loopback, where the other cannot reach it.
printf '127.0.0.1 localhost\n127.0.1.1 n1 n2\n' >"$state/hosts"
mount --bind "$state/hosts" /etc/hosts
hostname n1
ip netns add n2
ip link add name cable1 type veth peer name cable2 netns n2
ip -batch - <<<$'link set lo up\naddress add 10.0.0.1/24 dev cable1\nlink set cable1 up'
ip -netns n2 -batch - <<<$'link set lo up\naddress add 10.0.0.2/24 dev cable2\nlink set cable2 up'

cat >/etc/slurm/slurm.conf <<CONF
ClusterName=test
SlurmctldHost=n1(10.0.0.1)
SlurmUser=root
StateSaveLocation=$state/ctld
SlurmdSpoolDir=$state/spool-%n
SlurmctldLogFile=$state/slurmctld.log
SlurmdLogFile=$state/slurmd-%n.log
SlurmdPidFile=/run/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,requeue_delay=1
AuthInfo=cred_expire=10
KillWait=2
GresTypes=gpu
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=10.0.0.1
AccountingStorageTRES=gres/gpu,gres/gpu:fake,gres/gpu:fake-1g.10gb+me
NodeName=n[1-2] NodeAddr=10.0.0.[1-2] CPUs=4 RealMemory=20000 Gres=gpu:fake:2,gpu:fake-1g.10gb+me:2
NodeName=spare NodeAddr=10.0.0.3 State=DOWN
PartitionName=main Nodes=ALL Default=YES State=UP
PartitionName=gpu Nodes=n[1-2] State=UP
CONF
cat >/etc/slurm/gres.conf <<CONF
Name=gpu Type=fake File=/run/gpus/[0-1]
Name=gpu Type=fake-1g.10gb+me File=/run/gpus/[2-3]
CONF
install -m 600 /dev/stdin /etc/slurm/slurmdbd.conf <<CONF
DbdHost=localhost
SlurmUser=root
LogFile=$state/slurmdbd.log
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
CONF

wait_until() {
  for _ in $(seq 120); do "$@" >/dev/null 2>&1 && return; sleep 0.5; done
  echo "gave up waiting for: $*" >&2
  tail "$state"/*.log >&2
  exit 1
}
mungekey --create --keyfile /run/munge/key
munged --force --key-file /run/munge/key --log-file "$state/munge.log" --seed-file /run/munge/seed
mariadb-install-db --no-defaults --user=root --datadir="$state/db" >"$state/db.log" 2>&1
mariadbd --no-defaults --user=root --datadir="$state/db" --socket=/run/db.sock --skip-grant-tables \
  --bind-address=127.0.0.1 >>"$state/db.log" 2>&1 &
wait_until mariadb-admin --socket=/run/db.sock ping
slurmdbd
wait_until sacctmgr -n list cluster
slurmctld
slurmd -N n1
nsenter --net=/run/netns/n2 unshare --uts sh -c 'hostname n2 && slurmd -N n2'
wait_until sh -c 'sinfo -h -p gpu -t idle -o %D | grep -qx 2'

status=0
"$@" || status=$?
sacct -X -n -P --format=State,Partition,ReqTRES%200,Start,End,SubmitLine%2000 >"$state/jobs.txt"
exit $status
