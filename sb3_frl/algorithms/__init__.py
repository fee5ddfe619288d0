"""FedPG and Federated: SB3's face on a federation."""
