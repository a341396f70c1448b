"""What runs as the VM's first process. It uses the standard library and `stockade.guest` alone."""
