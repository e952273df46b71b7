"""Simulated engines, workloads, the load tester and the simulator."""
