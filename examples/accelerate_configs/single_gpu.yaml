# One GPU, with matrix products in bf16.
compute_environment: LOCAL_MACHINE
distributed_type: 'NO'
num_machines: 1
machine_rank: 0
num_processes: 1
mixed_precision: bf16
use_cpu: false
