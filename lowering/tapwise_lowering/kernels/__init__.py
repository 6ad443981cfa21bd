"""Operations that rules of any family share. They take decoded arguments and know no graph."""
