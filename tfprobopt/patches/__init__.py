"""Every patch of Keras and TensorFlow, and every use of their private names.

docs/architecture.md lists them, and a test holds it to that list.
"""
