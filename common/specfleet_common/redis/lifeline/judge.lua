-- Returns the members whose lifelines are lost.
local members, judge = KEYS[1], ARGV[1]
local lost = {}
for _, name in ipairs(redis.call('SMEMBERS', members)) do
  if is_lost(name, judge) then lost[#lost + 1] = name end
end
return lost
