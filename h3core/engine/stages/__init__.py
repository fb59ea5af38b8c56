"""From a config to a run that can step. Each stage takes what the one before returned.

make_blueprint -> scan_data -> encode_data -> load_model -> assemble -> start_training
"""
