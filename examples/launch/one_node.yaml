# accelerate launch --config_file examples/launch/one_node.yaml train.py --config run.yaml
# The run's `parallel:` section says how the processes share the work. Without one, they are replicas.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"  # h3core chooses the dtypes itself
num_machines: 1
num_processes: 8
