"""A covey `Env`, in the form that another library's trainers take. Each module imports its own host."""
