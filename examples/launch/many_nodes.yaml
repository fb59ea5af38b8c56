# On each node:
#   accelerate launch --config_file examples/launch/many_nodes.yaml --machine_rank N --main_process_ip FIRST_NODE \
#     train.py --config run.yaml parallel.shard=8
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"  # h3core chooses the dtypes itself
num_machines: 2
num_processes: 16  # on all nodes together
main_process_port: 29500
rdzv_backend: static
same_network: true
