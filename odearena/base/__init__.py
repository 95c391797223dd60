"""What every other package needs: errors, files, the terminal and this machine."""
