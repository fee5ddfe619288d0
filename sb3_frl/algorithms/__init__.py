"""FedPG, Federated, and the SB3 shell that they share."""
