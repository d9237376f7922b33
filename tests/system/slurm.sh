#!/usr/bin/env bash
# Run a command beside a one-node Slurm with two pretend GPUs: slurm.sh STATE_FOLDER COMMAND...
#
# Everything lives in namespaces of its own. It has no network but loopback, its configuration is mounted
# over Slurm's and never written there, and all its daemons end with the command.
set -euo pipefail
if [ -z "${INSIDE_TEST_SLURM:-}" ]; then
  INSIDE_TEST_SLURM=1 exec unshare --net --mount --uts --pid --fork --kill-child --mount-proc bash "$0" "$@"
fi
state=$1
shift
hostname node
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # With only 127.0.0.1, the resolver finds no usable address.
mkdir -p "$state"/{etc,ctld,spool,db}
printf '127.0.0.1 localhost node\n' >"$state/hosts"
mount --bind "$state/hosts" /etc/hosts
mount --bind "$state/etc" /etc/slurm
mount -t tmpfs -o mode=755 none /run
mkdir /run/munge /run/gpus
mknod /run/gpus/0 c 1 3
mknod /run/gpus/1 c 1 3

cat >/etc/slurm/slurm.conf <<CONF
ClusterName=test
SlurmctldHost=node(127.0.0.1)
SlurmUser=root
StateSaveLocation=$state/ctld
SlurmdSpoolDir=$state/spool
SlurmctldLogFile=$state/slurmctld.log
SlurmdLogFile=$state/slurmd.log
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
AccountingStorageHost=127.0.0.1
AccountingStorageTRES=gres/gpu,gres/gpu:fake
NodeName=node NodeAddr=127.0.0.1 CPUs=4 RealMemory=20000 Gres=gpu:fake:2 State=UNKNOWN
PartitionName=main Nodes=node Default=YES State=UP
PartitionName=gpu Nodes=node State=UP
CONF
echo 'Name=gpu Type=fake File=/run/gpus/[0-1]' >/etc/slurm/gres.conf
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
slurmd -N node
wait_until sh -c 'sinfo -h -o %t | grep -q idle'

status=0
"$@" || status=$?
sacct -X -n -P --format=State,Partition,ReqTRES%200,Start,End,SubmitLine%2000 >"$state/jobs.txt"
exit $status
