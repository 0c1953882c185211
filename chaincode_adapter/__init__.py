"""Ledgers that run the contract: embedded SQLite and Hyperledger Fabric."""
