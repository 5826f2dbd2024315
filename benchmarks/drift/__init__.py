"""The control loop under real CPU contention: python -m benchmarks.drift [SCENARIO...]"""
