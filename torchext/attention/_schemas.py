"""How the public schemas of the operators on valid positions end."""

POSITIONS = "Tensor? lengths=None, *, Tensor? mask=None"
INDEXED_POSITIONS = f"{POSITIONS}, Tensor? index=None"
