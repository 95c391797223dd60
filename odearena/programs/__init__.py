"""What the backends of one framework share. Nothing here imports a framework until it is used."""
