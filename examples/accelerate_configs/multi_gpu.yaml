# DDP: each GPU holds the whole model and optimizer. Set num_processes to the number of GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
machine_rank: 0
num_processes: 8
mixed_precision: bf16
use_cpu: false
